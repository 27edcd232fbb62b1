"""`python -m unswayed`, which is also how torchrun starts the commands."""

from unswayed.cli import main

if __name__ == "__main__":
    main()
