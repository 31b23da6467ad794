"""What people read: the terminal summary, the pages, JUnit and Markdown. Built from the tables alone."""
