"""What the jobs run. A task is a generator of `Result`s, which yields a `Turn` before it times anything."""
