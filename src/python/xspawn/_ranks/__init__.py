"""xspawn.launch, persistent ranks and jobs; see docs/architecture.md."""
