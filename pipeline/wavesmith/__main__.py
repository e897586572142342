from wavesmith.cli import main

raise SystemExit(main())
