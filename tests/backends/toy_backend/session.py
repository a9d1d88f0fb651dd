import zlib

import onnxruntime

from repmaf.backends.session import Session

from .artifact import read_manifest


class ToySession(Session):
    runtime = "Toy 1.0"

    def __init__(self, path):
        self.batch_sizes = read_manifest(path).batches
        self._session = onnxruntime.InferenceSession(zlib.decompress(path.read_bytes()))

    @classmethod
    def load_model(cls, source, options):
        return cls(source)

    def _run_batch(self, inputs):
        assert all(len(values) == 1 for values in inputs.values())
        names = [output.name for output in self._session.get_outputs()]
        return dict(zip(names, self._session.run(names, inputs), strict=True))
