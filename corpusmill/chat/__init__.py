"""Conversations -> ids and a loss mask. See docs/chat.md.

A record becomes messages (`readers.conversations`), the messages a text whose answers are known (`template`, `turns`),
and that text ids and a mask (`tokens`).
`blanks` spares most renderings. `encoder` takes a batch through these steps.
"""
