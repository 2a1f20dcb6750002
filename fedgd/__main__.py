from fedgd.cli import main

main()
