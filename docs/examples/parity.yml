# Copy to .github/workflows/, set the repository variable REPMAF_GIT_URL, and adjust the two paths.
name: Model parity

on:
  pull_request:
    paths: ["models/**"]

permissions:
  contents: read

jobs:
  verify:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
        with:
          lfs: true
      - uses: actions/setup-python@v7
        with:
          python-version: "3.14"
      - run: pip install "git+$REPMAF_GIT_URL"
        env:
          REPMAF_GIT_URL: ${{ vars.REPMAF_GIT_URL }}
      - run: repmaf verify models/model.onnx --checkpoint models/model.pth --json parity.json
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: parity
          path: parity.json
