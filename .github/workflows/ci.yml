# The parts of .ci/run that a stock runner can do, and all of it where a runner is set up for that.
name: CI

on:
  push:
    branches: ["**"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

defaults:
  run:
    # Naming the shell turns on pipefail.
    shell: bash

env:
  RUSTUP_TOOLCHAIN: "1.95"
  CARGO_INCREMENTAL: "0"
  # Unoptimised, this source of entropy slows the start of each of the tests' many servers.
  AWS_LC_SYS_NO_JITTER_ENTROPY: "1"

jobs:
  rust:
    name: Lint Rust
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - run: cargo fmt --all --check
      - run: cargo clippy --workspace --all-targets --locked -- -D warnings
      - run: cargo clippy --no-default-features --locked -- -D warnings

  scripts:
    name: Lint Python and shell
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: git ls-files -z '*.sh' .ci/run | xargs -0 shellcheck
      - run: pip install ruff mypy uv
      - run: ruff check .
      - run: ruff format --check .
      - name: Install the libraries whose types the examples use
        run: |
          uv venv "$RUNNER_TEMP/libraries"
          uv pip install --no-cache --python "$RUNNER_TEMP/libraries" -r examples/grpo/requirements.txt
          uv pip install --no-cache --python "$RUNNER_TEMP/libraries" --no-deps -r xtask/fixtures/launchers.txt
          uv venv "$RUNNER_TEMP/ray"
          uv pip install --no-cache --python "$RUNNER_TEMP/ray" 'ray==2.61.*'
      - name: Check types
        run: |
          check() { mypy --strict --python-executable "$RUNNER_TEMP/libraries/bin/python" "$@"; }
          for example in ddp grpo trainer accelerate lightning deepspeed; do
            check "examples/$example"
          done
          mypy --strict --untyped-calls-exclude ray --python-executable "$RUNNER_TEMP/ray/bin/python" examples/ray
          git ls-files 'crates/*.py' | while read -r file; do
            check "$file"
          done

  test:
    name: Test
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    services:
      postgres:
        image: postgres:15
        env:
          POSTGRES_PASSWORD: test
        ports: ["5432:5432"]
        options: --health-cmd pg_isready --health-interval 5s --health-retries 12
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: cargo test --workspace --locked
      - name: Test the store on PostgreSQL
        env:
          FABRUN_TEST_POSTGRES: postgres://postgres:test@127.0.0.1:5432/postgres
        run: |
          cargo test --workspace --locked -- --ignored ::postgres | tee "$RUNNER_TEMP/postgres.log"
          # A filter that matches no test would pass.
          grep -q '::postgres \.\.\. ok' "$RUNNER_TEMP/postgres.log"

  example:
    name: Train the DDP example
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - name: Train, and check that the loss falls
        run: |
          cargo run --locked -- apply -y -f examples/ddp/train.dstack.yml | tee "$RUNNER_TEMP/output"
          awk '/ loss / { last = $NF; if (!first) first = $NF } END { exit !(first && last < first / 4) }' "$RUNNER_TEMP/output"

  # It runs as root on a machine of the project's own, so never for a pull request.
  full:
    name: Corpus and end-to-end tests
    if: github.event_name == 'push' && vars.FULL_CI_RUNNER != ''
    runs-on: ${{ vars.FULL_CI_RUNNER }}
    timeout-minutes: 120
    env:
      FABRUN_CORPUS: ${{ vars.FABRUN_CORPUS }}
    steps:
      - uses: actions/checkout@v4
      - name: Check that the corpus is there
        run: test -d "${FABRUN_CORPUS:?set the repository variable FABRUN_CORPUS}"
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - run: .ci/run

  # GitHub counts a skipped job as passed, so this says what was left out.
  not-run:
    name: Corpus and end-to-end tests were NOT run
    if: github.event_name != 'push' || vars.FULL_CI_RUNNER == ''
    runs-on: ubuntu-24.04
    steps:
      - run: |
          message='The tests that need FABRUN_CORPUS or root on Debian were not run. CONTRIBUTING.md says how to run them.'
          echo "::warning title=Some tests were not run::$message"
          echo "$message" >>"$GITHUB_STEP_SUMMARY"
