"""A Tianyan emulator that runs tasks on Ketlab's engine. It is free and needs no key."""
