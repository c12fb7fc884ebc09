"""Find the main content of a WARC file's pages, and do nothing with it."""

import sys

from fastwarc.warc import ArchiveIterator, WarcRecordType
from resiliparse.extract.html2text import extract_plain_text
from resiliparse.parse.encoding import bytes_to_str, detect_encoding

for record in ArchiveIterator(sys.argv[1], WarcRecordType.response):
    body = record.reader.read()
    encoding = record.http_charset or detect_encoding(body, from_html_meta=True)
    extract_plain_text(bytes_to_str(body, encoding), main_content=True)
