# An lm-eval task that needs log-probabilities, on data that lies in the working folder.
task: toy_choice
dataset_path: json
dataset_kwargs: {data_files: {test: counting.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: start
doc_to_choice: choices
doc_to_target: 0
metric_list: [{metric: acc}]
