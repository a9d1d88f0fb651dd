"""One module per command, whose `COMMAND` has its options class, its example and its renderer.

`--help` imports the command's module, so report classes are imported only for type checking.
"""

# In the order of `repmaf --help`, which lists the commands without importing them.
SUMMARIES = {
    "train": "Train a network on an image directory.",
    "table": "Train or resume a table of the paper, and compare the results.",
    "compress": "Prune and distill a checkpoint, within an INT8 accuracy limit.",
    "ensemble": "Convert a ViT, DeiT or Swin to path-ensemble form.",
    "tune": "Time exact rewrites of an ONNX file, and keep the fastest.",
    "verify": "Check that an artifact's outputs match its checkpoint's.",
    "bench": "Check parity, then measure speed, load time and memory.",
    "report": "Compare every format and precision, and write an HTML page.",
    "predict": "Print the most probable labels of images.",
    "inspect": "Show the contents of a checkpoint or an artifact.",
    "doctor": "Show which runtimes are available, and why the others are not.",
    "demo": "Train, export, verify and benchmark on handwritten digits.",
    "export": "Export a checkpoint, and verify the artifact.",
}
