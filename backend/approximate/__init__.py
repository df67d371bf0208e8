"""Speed that changes the picture. Nothing here runs unless the user has chosen a level."""
