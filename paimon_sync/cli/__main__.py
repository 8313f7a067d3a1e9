from paimon_sync.cli import main

raise SystemExit(main())
