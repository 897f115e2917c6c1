"""Meta-World: a Sawyer arm, 50 tabletop tasks and a scripted expert for each."""
