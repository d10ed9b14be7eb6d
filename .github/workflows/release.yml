name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95"
  CARGO_INCREMENTAL: "0"

jobs:
  agents:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: cargo xtask dist --agent-only
      - uses: actions/upload-artifact@v4
        with:
          name: agent-${{ matrix.runner }}
          path: target/dist/fabrun-agent-linux-*
          if-no-files-found: error

  archives:
    needs: agents
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-15-intel]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - uses: actions/download-artifact@v4
        with:
          pattern: agent-*
          merge-multiple: true
          path: agents
      - run: cargo xtask dist --agents agents
      - name: Try the archive outside the checkout
        run: |
          tar -xzf target/dist/*.tar.gz -C "$RUNNER_TEMP" --strip-components 1
          cd "$RUNNER_TEMP"
          ./fabrun apply -f examples/clouds/aws.dstack.yml --dry-run --offline
          if [ "$RUNNER_OS" = Linux ]; then ./fabrun apply -y -f examples/hello/hello.dstack.yml; fi
          ./fabrun server stop
      - name: Try the wheel outside the checkout
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --no-index target/dist/*.whl
          PATH=$RUNNER_TEMP/venv/bin:$PATH
          cd "$RUNNER_TEMP/venv/share/fabrun"
          fabrun apply -f examples/clouds/aws.dstack.yml --dry-run --offline
          if [ "$RUNNER_OS" = Linux ]; then fabrun apply -y -f examples/hello/hello.dstack.yml; fi
          fabrun server stop
      - uses: actions/upload-artifact@v4
        with:
          name: archive-${{ matrix.runner }}
          path: |
            target/dist/*.tar.gz
            target/dist/*.whl
          if-no-files-found: error

  publish:
    if: github.ref_type == 'tag'
    needs: archives
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          pattern: archive-*
          merge-multiple: true
      - run: sha256sum -- *.tar.gz *.whl >SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --generate-notes -- *.tar.gz *.whl SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
