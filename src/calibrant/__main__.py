from calibrant.cli.main import main

main()
