"""`python -m gpucells` is the `gpucells` command."""

from gpucells.runners.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
