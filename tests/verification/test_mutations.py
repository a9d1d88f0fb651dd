"""A fast subset of the mutation benchmark."""

from sections.mutations import MIN_CHANGED_FRACTION, run_mutations


def test_verify_detects_every_harmful_mutation(tmp_path):
    variants = [("onnx", "fp16"), ("onnx", "int8"), ("ncnn", "fp16")]
    options = {"fault_count": 6, "seed": 0, "step_count": 200, "image_count": 150}
    mutations = run_mutations(tmp_path, variants, **options)
    harmful = [x for x in mutations if x.changed_fraction >= MIN_CHANGED_FRACTION]
    assert len({x.task for x in harmful}) == 3
    assert len(harmful) >= 15
    assert [x for x in harmful if not x.is_detected] == []
