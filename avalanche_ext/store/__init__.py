"""What finished tasks leave behind, and the file that holds it. Private."""
