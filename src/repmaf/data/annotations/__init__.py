"""Readers of ground-truth boxes, in COCO JSON and YOLO text."""
