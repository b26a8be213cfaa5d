from jobdsl.cli import main

main()
