from refseg.cli import main

main()
