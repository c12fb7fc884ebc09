"""What is measured on a text, and which documents are copies of others."""
