"""Conversations -> ids and a loss mask. See docs/reference/chat.md.

A record becomes OpenAI's messages (`shapes`), the messages a text whose answers are known (`forms`,
`template`, `turns`), and that text ids and a mask (`tokens`). `losses` checks what the template kept.
`blanks` spares most renderings. `encoder` takes a batch through these steps, and shortens what does not fit.
"""
