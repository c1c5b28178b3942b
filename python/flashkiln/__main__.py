"""`python -m flashkiln` is the command, for when it is not on PATH."""

from _flashkiln_native import run_command

if __name__ == "__main__":
    run_command()
