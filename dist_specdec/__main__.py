from dist_specdec.cli.main import main

main()
