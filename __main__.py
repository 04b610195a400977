from kilnlm.__main__ import main

main()
