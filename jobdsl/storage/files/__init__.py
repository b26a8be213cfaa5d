"""Tables in text and Parquet files. It may import `values`.

`csv_reader` loads a text file: `source` supplies the bytes, `tokenizer` splits them into cells, and `dialect` detects
the header. For each of `columns`, `type_inference` selects one of `column_parsers`. `date_inference` detects date
formats, and `datetime_parser` parses them. `csv_writer` saves text, and `parquet` loads and saves Parquet.
"""
