"""``python -m lit_chunkce``."""

from lit_chunkce.cli import main

if __name__ == "__main__":
    main()
