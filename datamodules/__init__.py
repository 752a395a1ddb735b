"""What is asked: tasks, their files, their prompts and the formats of their answers."""
