# An lm-eval task that needs generated text, on data that lies in the working folder.
task: toy_writing
dataset_path: json
dataset_kwargs: {data_files: {test: counting.jsonl}}
test_split: test
output_type: generate_until
doc_to_text: start
doc_to_target: " {{choices[0]}}"
generation_kwargs: {until: [","], max_gen_toks: 8}
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
