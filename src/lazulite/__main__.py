from lazulite.cli import main

main()
