"""`python -m thinkworld_trainer`, which is how `torchrun` starts the command."""

from thinkworld_trainer.cli import main

if __name__ == "__main__":
    main()
