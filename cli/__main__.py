from ling_edge.cli.main import main

main()
