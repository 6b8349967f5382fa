from fullstop.cli import main

main()
