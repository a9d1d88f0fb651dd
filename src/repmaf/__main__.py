from repmaf.cli.app import main

main()
