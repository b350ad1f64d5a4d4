from headshear.cli.app import main

main()
