# Tasks, methods, profiles and studies. docs/settings.md explains how they are layered.
# The prompts, the LoRA rank and the batch size are ours: our copy of the paper does not give them.

defaults:
  method: lora
  profile: quick

tasks:
  esci:
    about: Is a product Exact, a Substitute, a Complement or Irrelevant for a query?
    source: datamodules.sources.esci:Esci
    format: {kind: label, labels: [Exact, Substitute, Complement, Irrelevant]}
    prompt:
      instruction: >-
        You are an e-commerce expert. Judge how a product relates to a shopper's query.
        Exact: it meets the whole query. Substitute: it misses a detail but would serve.
        Complement: it is used with the wanted item. Irrelevant: none of these.
        Answer with that one word.
      input: ["Query: {query}", "Product: {title}"]
      keep: [query]
      cue: "Label:"
    metrics: [micro_f1, macro_f1]
    floors: [majority, random]
    max_new_tokens: 6

  queryner:
    about: Tag each word of a search query with one of 17 types.
    source: datamodules.sources.queryner:QueryNer
    format:
      kind: tags
      labels: [UoM, color, condition, content, core_product_type, creator, department, material, modifier,
               occasion, origin, price, product_name, product_number, quantity, shape, time]
    prompt:
      instruction: >-
        You are an e-commerce expert. Split a shopper's query into its parts. Write (word, tag) for each word.
        A tag is O, or B- to begin a part or I- to continue it, followed by UoM, color, condition, content,
        core_product_type, creator, department, material, modifier, occasion, origin, price, product_name,
        product_number, quantity, shape or time.
      input: ["Query: {query}"]
      keep: [query]
      cue: "Tags:"
    metrics: [f1, precision, recall]
    floors: [frequent-tag]

  amasum:
    about: Write a product's verdict from its four most helpful reviews.
    source: datamodules.sources.amasum:AmaSum
    format: {kind: text}
    prompt:
      instruction: >-
        You are an e-commerce expert. Sum up these customer reviews of a product as a verdict
        of one or two sentences.
      input: ["Review: {reviews}"]
      cue: "Verdict:"
    metrics: [rouge1, rougeL]
    floors: [lead]
    max_new_tokens: 96

  descriptions:
    about: Write a product's description from its title, brand, colour and bullet points.
    source: datamodules.sources.descriptions:Descriptions
    format: {kind: text}
    prompt:
      instruction: You are an e-commerce expert. Write the description for this product's page.
      input: ["Title: {title}", "Brand: {brand}", "Color: {color}", "- {bullets}"]
      cue: "Description:"
    metrics: [rouge1, rougeL, invented_numbers]
    floors: [copy-bullets]
    max_new_tokens: 512

methods:
  lora:
    about: Train a LoRA adapter on a causal language model.
    module: lit_modules.llm.module:LanguageModel
    learns: true
  zero-shot:
    about: Ask the model as it is, locally or by --api.
    module: lit_modules.llm.module:LanguageModel
  few-shot:
    about: The same, after four worked examples from the training set.
    module: lit_modules.llm.module:LanguageModel
    shots: 4
  bert:
    about: Fine-tune an encoder to classify (esci, queryner).
    module: lit_modules.baselines.encoder:Classifier
    learns: true
  t5:
    about: Fine-tune an encoder-decoder to write (amasum, descriptions).
    module: lit_modules.baselines.seq2seq:Seq2Seq
    learns: true
  floors:
    about: Only the task's floors, which need no model.
    module: lit_modules.baselines.floors:Floor

profiles:
  smoke:
    about: Tiny random models on the demo shop. Seconds, and no network.
    model: random:llama
    dtype: float32
    train_size: 16
    validation_size: 4
    limit: 16
    epochs: 1
    text_tokens: 48
    max_new_tokens: 8
    study_scale: 0.001
    merging: {examples: 8, epochs: 1}
    methods:
      bert: {model: "random:bert"}
      t5: {model: "random:t5"}

  quick:
    about: SmolLM2-135M-Instruct on the demo shop. Minutes on a laptop.
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    max_length: 2048
    validation_size: 64
    study_scale: 0.05
    tasks:
      esci: {train_size: 480, limit: 2000, text_tokens: 64}
      queryner:
        train_size: 1000
        limit: 2000
        methods:
          lora: {epochs: 3, learning_rate: 2.0e-3, lora: {alpha: 32}} # Chosen on the validation set.
      amasum: {train_size: 400, limit: 200, text_tokens: 224, max_new_tokens: 64}
      descriptions: {train_size: 400, limit: 200, text_tokens: 192, max_new_tokens: 128, prefer_support: 0.4}
    methods:
      bert: &bert
        model: google-bert/bert-base-uncased
        load_in_8bit: false
        learning_rate: 3.0e-5
        schedule: linear
        optimizer: adamw
        batch_size: 16
        epochs: 3
        max_length: 512
      t5: {model: google-t5/t5-small, learning_rate: 3.0e-4, schedule: linear, max_length: 512}

  paper:
    about: Llama-2-7B in 8 bits on the official data, with the paper's settings. Needs a GPU.
    model: meta-llama/Llama-2-7b-hf
    data: official
    load_in_8bit: true
    dtype: bfloat16
    max_length: 1500
    train_size: 5000
    epochs: 3
    learning_rate: 3.0e-5
    schedule: cosine
    optimizer: paged_adamw_8bit
    gradient_checkpointing: true
    lora: {rank: 16, alpha: 16, dropout: 0.05, targets: all-linear}
    engine: {pack_tokens: 4096, cache_mb: 16384}
    tasks:
      esci: {limit: 1000}
      descriptions: {limit: 10000}
    methods:
      bert: *bert
      t5: # The defaults of the transformers Trainer, as in the paper.
        model: google-t5/t5-base
        load_in_8bit: false
        learning_rate: 5.0e-5
        schedule: linear
        warmup: 0
        optimizer: adamw
        max_length: 512

studies:
  baselines:
    about: LoRA against zero-shot, few-shot, BERT and T5 on each task.
    grids:
      - {task: [esci, queryner], method: [lora, zero-shot, few-shot, bert]}
      - {task: [amasum, descriptions], method: [lora, zero-shot, few-shot, t5]}

  train-size:
    about: LoRA at each of the paper's training sizes, scaled to the profile.
    settings: {prefer_support: 0} # Else the kind of example would change with the size.
    grids:
      - {task: esci, paper_train_size: [5000, 10000, 50000]}
      - {task: queryner, paper_train_size: [1000, 5000, 7841]}
      - {task: [amasum, descriptions], paper_train_size: [1000, 5000, 10000, 25000]}

  merge-pairs:
    about: Each pair of specialists merged by the paper's mean, and scored on both tasks.
    settings: &apart {keep_out: [esci, queryner, amasum, descriptions]}
    grids:
      - task: ["esci,queryner", "esci,amasum", "esci,descriptions",
               "queryner,amasum", "queryner,descriptions", "amasum,descriptions"]
        merge: mean

  merge-all:
    about: Four specialists against mixed training and each way of merging them.
    settings: *apart
    grids:
      - {task: "esci,queryner,amasum,descriptions", merge: [mean, factor-mean, ties, dare, svd, tuned]}
      - {task: "esci,queryner,amasum,descriptions"}
