from boostres_cli.main import main

main()
