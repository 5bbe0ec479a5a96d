"""What the commands doctor, bench, quality and convert run. Nothing on a token's path imports these."""
