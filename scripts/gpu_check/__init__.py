"""First contact with a card: `jobs` lists the work, `supervisor` runs each job in a process, `report` writes it up."""
