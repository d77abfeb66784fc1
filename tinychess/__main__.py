"""`python -m tinychess`, which is also what `torchrun -m` needs."""

from tinychess.cli import main

if __name__ == "__main__":
    main()
