from beer_flwr.cli import main

main()
