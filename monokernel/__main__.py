from monokernel.cli import main

raise SystemExit(main())
