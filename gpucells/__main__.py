"""`python -m gpucells` is the `gpucells` command."""

from gpucells.headless.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
