from pluton.cli import main

main()
