from selftrain_det.cli import main

main()
