from layoutc.cli.main import main

main()
