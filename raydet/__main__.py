from raydet.cli import main

main()
