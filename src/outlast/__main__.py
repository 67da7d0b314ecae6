"""`python -m outlast` is the `outlast` command."""

from outlast._cli.main import main

main()
