# Tasks, methods, profiles and studies. docs/settings.md explains how they are layered.
# docs/papers.md says which prompts and settings are the papers' and which are ours.

defaults:
  method: lora
  profile: quick

# What a task of your own gets unless it says otherwise.
kinds:
  label: {metrics: [micro_f1, macro_f1], floors: [majority, random, linear]}
  labels: {metrics: [micro_f1, macro_f1], floors: [majority]}
  grade:
    source: datamodules.sources.relevance:EsciGrades
    metrics: [ndcg@10, spearman, mrr]
    floors: [bm25, random, linear]
  attributes:
    source: datamodules.sources.attributes:ProductAttributes
    metrics: [f1, precision, recall, invented_values]
    floors: [dictionary, linear]
  tags: {metrics: [f1, precision, recall], floors: [frequent-tag, linear]}
  text: {metrics: [rouge1, rougeL], floors: [copy-input, constant], max_new_tokens: 128, no_repeat: 4}

# What `choose` races on each kind of answer, cheapest first. The floors go before them.
contenders:
  label: &text-contenders [linear, boosted, encoder, zero-shot, few-shot, lora]
  grade: *text-contenders
  tags: &span-contenders [linear, encoder, zero-shot, few-shot, lora]
  attributes: *span-contenders
  labels: [zero-shot, few-shot, lora]
  text: [zero-shot, few-shot, t5, lora]
  choice: [linear, boosted, per-candidate, clhe]
  ranking: [linear, boosted, sasrec, per-candidate]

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
    floors: [majority, random, linear]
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
    floors: [frequent-tag, linear]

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
    floors: [lead, constant]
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
    floors: [copy-bullets, constant]
    max_new_tokens: 512

  relevance:
    about: How relevant is a product to a query? Grades are numbers, or labels with gains.
    format: {kind: grade}
    prompt:
      instruction: You are an e-commerce expert. Grade how relevant a product is to a shopper's query.
      list_labels: true
      input: ["Query: {query}", "Product: {title}"]
      keep: [query]
      cue: "Grade:"

  categories:
    about: Where in the shop's taxonomy does a product belong?
    source: datamodules.sources.categories:Categories
    format: {kind: label}
    prompt:
      instruction: You are an e-commerce expert. Name the product's category.
      list_labels: true
      input: ["Title: {title}", "Brand: {brand}", "Description: {description}"]
      cue: "Category:"
    floors: [majority, linear]

  matching:
    about: Are two records the same product?
    source: datamodules.sources.matching:Matching
    format: {kind: label, labels: [same, different], positive: same}
    prompt:
      instruction: >-
        You are an e-commerce expert. Do the records A and B describe the same product? Answer same or different.
      input: ["A *: {left_*}", "B *: {right_*}"] # A line is repeated for each pair of columns.
    metrics: [f1, precision, recall]
    floors: [random, linear]
    max_new_tokens: 4

  attributes:
    about: Which values of which attributes does a product's title give?
    format: {kind: attributes}
    prompt:
      instruction: >-
        You are an e-commerce expert. Give the product's attributes as a JSON object.
        Copy each value from the title, and leave out an attribute that it does not give.
      list_labels: true
      input: ["Title: {title}", "Category: {category}"]
      cue: "Attributes:"

  bundles: &bundles
    about: Which candidate completes a bundle? For any folder in the layout of POG and Spotify.
    source: datamodules.sources.bundles:Bundles
    method: bundle-llm
    format: {kind: choice}
    prompt:
      instruction: >-
        You are a product bundling expert. Some items of a bundle are given.
        Choose the candidate that belongs in the same bundle. Answer with its letter.
      input: ["Bundle:", "{number}. {context}", "Candidates:", "{letter}. {candidates}"]
    metrics: [hit_rate]
    floors: &item-floors [random, popularity, co-occurrence, tf-idf, blind, blind-title, buy-again, linear]
    negatives: popularity
    max_new_tokens: 4
    methods:
      per-candidate: &belongs
        prompt:
          instruction: A bundle holds these items.
          input: ["- {context}", "Does the next item belong in it? Answer Yes or No.", "- {candidates}"]
      per-candidate-vst: *belongs
      linear: &linear-ranker {module: "lit_modules.recommenders.linear:LinearRanker"}
      boosted: &boosted-ranker {module: "lit_modules.recommenders.boosted:BoostedRanker"}
  pog:
    <<: *bundles
    about: Fashion outfits from Taobao.
    dataset: pog
    fusion: {separator: none}
  pog_dense:
    <<: *bundles
    about: The same, with denser user feedback.
    dataset: pog_dense
    fusion: {separator: none}
    bundler: {item_view: dropout, item_weight: 0.1, bundle_weight: 2, bundle_temperature: 0.05}
  spotify:
    <<: *bundles
    about: Playlists.
    dataset: spotify
    bundler: {item_view: dropout, item_weight: 0.1, item_temperature: 0.05, kept_share: 0.05, bundle_temperature: 0.2}
  spotify_sparse:
    <<: *bundles
    about: Shorter playlists.
    dataset: spotify_sparse
    bundler: {item_view: dropout, item_weight: 0.1, item_temperature: 0.2, kept_share: 0.05,
              bundle_weight: 1, bundle_temperature: 1}

  rerank: &rerank
    about: Rank candidates by what a user will buy next. For any folder of Amazon reviews.
    source: datamodules.sources.histories:Histories
    method: vst
    format: {kind: ranking}
    prompt:
      instruction: Here is a chronological list of my purchase history for some products including the title of each product.
      input:
        - "- {context}"
        - &offer "There are {count} candidate products I am considering to buy:"
        - "- {candidates}"
        - &rank >-
          Please rank these {count} candidate products based on the likelihood that I would like to purchase next most
          according to the given purchase history. You cannot generate products that are not in the given candidate list.
        - &layout Answer with a numbered list of their titles.
      keep: [candidates]
    metrics: &rerank-metrics [ndcg@5, ndcg@10, ndcg@20, recall@1, recall@5, recall@10, recall@20, ndcg@1]
    floors: *item-floors
    limit: 200
    history: 5
    max_new_tokens: 512
    methods:
      per-candidate: &next-purchase
        prompt:
          instruction: A shopper bought these items, in this order.
          input: ["- {context}", "Will they buy the next item? Answer Yes or No.", "- {candidates}"]
          keep: []
      per-candidate-vst: *next-purchase
      linear: *linear-ranker
      boosted: *boosted-ranker
  amazon_sports: {<<: *rerank, about: "Amazon 2014: Sports and Outdoors.", dataset: Sports_and_Outdoors}
  amazon_clothing: {<<: *rerank, about: "Amazon 2014: Clothing, Shoes and Jewelry.", dataset: Clothing_Shoes_and_Jewelry}
  amazon_beauty: {<<: *rerank, about: "Amazon 2014: Beauty.", dataset: Beauty}
  amazon_toys: {<<: *rerank, about: "Amazon 2014: Toys and Games.", dataset: Toys_and_Games}

  token-control:
    <<: *bundles
    about: Invented bundles in which only an item's vectors tell what goes with it. For the study `controls`.
    source: datamodules.sources.controls:ControlBundles
    candidates: 4
    negatives: uniform
    floors: [tf-idf, blind-title]
  photo-control:
    <<: *rerank
    about: Invented purchases in which only the photos tell what comes next. For the study `controls`.
    source: datamodules.sources.controls:ControlHistories
    candidates: 4
    metrics: [recall@1]
    floors: [tf-idf, blind-title]

methods:
  lora:
    about: Train a LoRA adapter on a causal language model.
    module: lit_modules.llm.module:LanguageModel
  zero-shot:
    about: Ask the model as it is, locally or by --api.
    module: lit_modules.llm.module:LanguageModel
    learns: false
  few-shot:
    about: The same, after the four training examples that are most like the question.
    module: lit_modules.llm.module:LanguageModel
    learns: false
    shots: 4
    shots_by: nearest
  bert:
    about: Fine-tune an encoder to give labels or tags, by the paper's recipe.
    module: lit_modules.baselines.encoder:Classifier
  t5:
    about: Fine-tune an encoder-decoder to write (amasum, descriptions).
    module: lit_modules.baselines.seq2seq:Seq2Seq
  linear:
    about: A linear model on n-grams and overlaps, or on co-purchases and popularity. It takes seconds.
    module: lit_modules.classic.linear:Linear
  boosted:
    about: Gradient-boosted trees on the same features.
    module: lit_modules.classic.boosted:Boosted
  encoder:
    about: Fine-tune a small pretrained encoder.
    module: lit_modules.encoders.module:Encoder
  sasrec:
    about: Self-attention over a shopper's purchases, scored against the whole catalogue.
    module: lit_modules.recommenders.sasrec:SasRec
    <<: &sasrec {epochs: 12, batch_size: 128, learning_rate: 5.0e-3, weight_decay: 0.05, dtype: float32}
  floors:
    about: Only the task's floors, which need no model.
    module: lit_modules.baselines.floors:Floor
  predictions:
    about: Score the answers of a system that you already have, from --predictions FILE.
    module: lit_modules.baselines.given:GivenAnswers

  bundle-llm:
    about: The lettered question with a fused feature token per item. LoRA is trained first, then the fusion.
    module: lit_modules.llm.hybrid:HybridModel
  per-candidate: &per-candidate
    about: Ours, for bundles and reranking. The same tokens and stages, with a yes or a no for each candidate.
    module: lit_modules.llm.per_candidate:PerCandidate
    fusion: {affinity: true}
    start_from: boosted
  per-candidate-vst:
    <<: *per-candidate
    about: The same, with a visual summary after each title.
    prompt: {item: "{title}. {summary}{token}", candidate: "{title}. {summary}{token}"}
  clhe:
    about: A hierarchical bundle encoder with contrastive losses, chosen from a grid on validation.
    module: lit_modules.bundlers.clhe:Clhe
    <<: &bundler
      search: {learning_rate: [1.0e-2, 1.0e-3, 1.0e-4], weight_decay: [1.0e-3, 1.0e-4, 1.0e-5, 1.0e-6]}
      <<: &bundler-training
        optimizer: adam
        batch_size: 256
        epochs: 50
        patience: 10
        schedule: constant
        warmup: 0
        max_grad_norm: 1000
        validation_size: 1000
        dtype: float32
  multivae: {<<: *bundler, about: A variational autoencoder of bundles., module: "lit_modules.bundlers.classic:MultiVae"}
  bilstm: {<<: *bundler, about: A bidirectional LSTM over a bundle's items., module: "lit_modules.bundlers.classic:BiLstm"}
  hypergraph: {<<: *bundler, about: A convolution with bundles as hyperedges., module: "lit_modules.bundlers.classic:HyperGraph"}

  title-only: &strategy
    about: Rank from the titles of the user's purchases.
    module: lit_modules.llm.module:Reranker
  mm:
    <<: *strategy
    about: Rank from their titles and photos.
    prompt: &mm
      instruction: >-
        Here is a chronological list of my purchase history for some products including the title and the image of each product.
      item: "{title} {photo}"
  mm-icl:
    <<: *strategy
    about: The same, with the last purchase as a worked example.
    prompt:
      instruction: "Here is a chronological list of my purchase history:"
      item: "{title} {photo}"
      input:
        - "- {earlier}"
        - >-
          Then if I ask you to recommend a new product, you should recommend {last_title}.
          Now I've just purchased {last}, I want to buy a new product.
        - *offer
        - "- {candidates}"
        - *rank
        - *layout
  mm-cot:
    <<: *strategy
    about: The same as mm, asked to think step by step.
    prompt:
      <<: *mm
      input: ["- {context}", *offer, "- {candidates}", *rank, Please think step by step., *layout]
    max_new_tokens: 1024
  vst:
    <<: *strategy
    about: Visual-Summary Thought. Rank from titles and a summary of each photo.
    prompt:
      instruction: >-
        Here is a chronological list of my purchase history for some products including the title and the description
        of each product.
      item: "({title}, {summary})"
  summary-vst:
    <<: *strategy
    about: Rank from the summaries alone.
    prompt: &summarised
      instruction: >-
        Here is a chronological list of my purchase history for some products including the description of each product.
      item: "{summary}"
  titlesum-vst:
    <<: *strategy
    about: Rank from a summary of each title and of each photo.
    prompt: {<<: *summarised, item: "({title_summary}, {summary})"}
  title-based-vst:
    <<: *strategy
    about: Rank from summaries that were written with the title in view.
    prompt: *summarised
    summaries: {question: "This is an image related to {title}. Please provide a detailed description of the given image."}

profiles:
  smoke:
    about: Tiny random models on the demo shop. Seconds, and no network.
    model: random:llama
    shortlist: ["random:llama", "random:gpt2"]
    dtype: float32
    train_size: 16
    validation_size: 4
    limit: 16
    epochs: 1
    text_tokens: 48
    max_new_tokens: 8
    study_scale: 0.001
    merging: {examples: 8, epochs: 1}
    tasks:
      bundles: &smoke-bundles
        text_tokens: null
        features: &tiny-features {image_encoder: "random:dinov2", text_encoder: "random:bert", graph: {epochs: 3}}
        options: &tiny-options {BoostedFloor: {features: *tiny-features, top: 8}}
      pog: *smoke-bundles
      pog_dense: *smoke-bundles
      spotify: *smoke-bundles
      spotify_sparse: *smoke-bundles
      token-control: *smoke-bundles
      rerank: &smoke-rerank
        model: random:llava
        limit: 4
        text_tokens: null
        max_length: 2048
        features: *tiny-features
        options: *tiny-options
        summaries: {max_new_tokens: 8}
      amazon_sports: *smoke-rerank
      amazon_clothing: *smoke-rerank
      amazon_beauty: *smoke-rerank
      amazon_toys: *smoke-rerank
      photo-control: *smoke-rerank
    methods:
      bert: {model: "random:bert"}
      encoder: {model: "random:bert", learning_rate: 1.0e-3}
      t5: {model: "random:t5"}
      per-candidate-vst: {summaries: {model: "random:llava"}}
      clhe: &smoke-bundler {epochs: 2, search: {learning_rate: [1.0e-2, 1.0e-3], weight_decay: []}}
      multivae: *smoke-bundler
      bilstm: *smoke-bundler
      hypergraph: *smoke-bundler

  quick:
    about: SmolLM2-135M-Instruct on the demo shop. Minutes on a laptop.
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    shortlist: [HuggingFaceTB/SmolLM2-135M-Instruct, HuggingFaceTB/SmolLM2-360M-Instruct]
    max_length: 2048
    train_size: 1000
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
      relevance: {limit: 2000, text_tokens: 64}
      categories: {limit: 2000, text_tokens: 64}
      matching: {limit: 2500, validation_size: 500, text_tokens: 160, field_tokens: 40}
      attributes: {limit: 500, text_tokens: 96}
      bundles: &quick-bundles
        method: per-candidate
        train_size: 1024
        limit: 1000
        field_tokens: 28
        methods:
          bundle-llm: # A letter that follows its title has read it, which a small model needs.
            prompt: {input: ["Bundle:", "{number}. {context}", "Candidates:", "{candidates}: {letter}"]}
            curriculum: 0.7
      pog: *quick-bundles
      pog_dense: *quick-bundles
      spotify: *quick-bundles
      spotify_sparse: *quick-bundles
      token-control: *quick-bundles
      rerank: &quick-rerank
        model: &small-vision HuggingFaceTB/SmolVLM-256M-Instruct
        train_size: 1024
        max_length: 4096
        max_new_tokens: 128
        summaries: {max_new_tokens: 64}
        methods:
          mm-cot: {max_new_tokens: 256}
          per-candidate: &quick-next {model: HuggingFaceTB/SmolLM2-135M-Instruct, field_tokens: 18}
          per-candidate-vst: *quick-next
      amazon_sports: *quick-rerank
      amazon_clothing: *quick-rerank
      amazon_beauty: *quick-rerank
      amazon_toys: *quick-rerank
      photo-control: *quick-rerank
    methods:
      bundle-llm: &quick-hybrid {epochs: 1, learning_rate: 5.0e-4, fusion: {learning_rate: 2.0e-3, examples: 512}}
      per-candidate: *quick-hybrid
      per-candidate-vst: {<<: *quick-hybrid, summaries: {model: *small-vision}}
      clhe: &quick-bundler {validation_size: 1000, search: {learning_rate: [1.0e-2, 1.0e-3], weight_decay: [1.0e-5]}}
      multivae: *quick-bundler
      bilstm: *quick-bundler
      hypergraph: *quick-bundler
      linear: &every-row {train_size: all, validation_size: 2000}
      boosted: *every-row
      sasrec: *every-row
      encoder: &encoder # A null is chosen by the task. The others undo what a profile sets for language models.
        {<<: *every-row, model: null, epochs: null, learning_rate: null, patience: null, max_length: 128,
         schedule: linear, optimizer: adamw, dtype: auto, needs_gpu: false}
      bert: &bert
        model: google-bert/bert-base-uncased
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
    shots_by: seeded
    no_repeat: null
    needs_gpu: true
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
      bundles: &paper-bundles
        negatives: uniform
        max_length: 4096
        features: &paper-features
          owners: true
          image_encoder: Salesforce/blip2-opt-2.7b
          text_encoder: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
          graph: {learning_rate: 1.0e-3, most_steps: null, epochs: 1000, patience: 10}
      pog: *paper-bundles
      pog_dense: *paper-bundles
      token-control: *paper-bundles
      spotify: &paper-playlists {<<: *paper-bundles, methods: {clhe: {epochs: 100}}}
      spotify_sparse: *paper-playlists
      rerank: &paper-rerank {model: llava-hf/llava-1.5-7b-hf, load_in_8bit: false, max_length: 4096,
                             engine: {cache_mb: 8192}, features: *paper-features, metrics: *rerank-metrics}
      amazon_sports: *paper-rerank
      amazon_clothing: *paper-rerank
      amazon_beauty: *paper-rerank
      amazon_toys: *paper-rerank
      photo-control: *paper-rerank
    methods:
      bundle-llm: &paper-hybrid
        train_size: 1024
        batch_size: 16
        epochs: 10
        keep_epoch: best
        learning_rate: 3.0e-4
        schedule: linear
        warmup: 0.03125 # 20 of 640 steps.
        optimizer: adamw
        lora: {rank: 8, alpha: 16, dropout: 0.05, targets: [q_proj, v_proj]}
      per-candidate: *paper-hybrid
      per-candidate-vst: {<<: *paper-hybrid, summaries: {model: llava-hf/llava-1.5-7b-hf}}
      clhe: *bundler-training
      multivae: *bundler-training
      bilstm: *bundler-training
      hypergraph: *bundler-training
      linear: *every-row
      boosted: *every-row
      sasrec: {<<: [*every-row, *sasrec], optimizer: adamw}
      encoder: *encoder
      bert: *bert
      t5: # The defaults of the transformers Trainer, as in the paper.
        model: google-t5/t5-base
        learning_rate: 5.0e-5
        schedule: linear
        warmup: 0
        optimizer: adamw
        max_length: 512

  full:
    about: Qwen3-4B-Instruct on every row, with early stopping. For a real choice, on one GPU.
    model: Qwen/Qwen3-4B-Instruct-2507
    shortlist: [Qwen/Qwen3-4B-Instruct-2507, Qwen/Qwen3-1.7B, HuggingFaceTB/SmolLM3-3B]
    data: official
    needs_gpu: true
    max_length: 2048
    limit: all
    validation_size: 1000
    epochs: 5
    patience: 1
    batch_size: 32
    learning_rate: 2.0e-4
    lora: {rank: 16, alpha: 32}
    engine: {pack_tokens: 2048, cache_mb: 8192}
    tasks:
      bundles: &full-bundles {method: per-candidate}
      pog: *full-bundles
      pog_dense: *full-bundles
      token-control: *full-bundles
      spotify: *full-bundles
      spotify_sparse: *full-bundles
      rerank: &full-rerank
        model: &full-vision HuggingFaceTB/SmolVLM-Instruct
        max_length: 4096
        methods:
          per-candidate: {model: Qwen/Qwen3-4B-Instruct-2507}
          per-candidate-vst: {model: Qwen/Qwen3-4B-Instruct-2507}
      amazon_sports: *full-rerank
      amazon_clothing: *full-rerank
      amazon_beauty: *full-rerank
      amazon_toys: *full-rerank
      photo-control: *full-rerank
    methods:
      per-candidate-vst: {summaries: {model: *full-vision}}
      linear: *every-row
      boosted: *every-row
      sasrec: {<<: [*every-row, *sasrec], patience: null}
      encoder: *encoder
      bert: {<<: *bert, epochs: 5}
      t5: {model: google/flan-t5-base, learning_rate: 3.0e-4, schedule: linear, max_length: 512}
      clhe: *bundler-training
      multivae: *bundler-training
      bilstm: *bundler-training
      hypergraph: *bundler-training

studies:
  shortlist:
    about: Race several models on validation as `choose` does, and confirm the best on test.
    picks: true
    grids: [{test_on: validation}]

  baselines:
    about: LoRA against zero-shot, few-shot, BERT and T5 on each task.
    group: all
    grids:
      - {task: [esci, queryner], method: [lora, zero-shot, few-shot, bert]}
      - {task: [amasum, descriptions], method: [lora, zero-shot, few-shot, t5]}

  train-size:
    about: LoRA at each of the paper's training sizes, scaled to the profile.
    group: all
    settings: {prefer_support: 0} # Else the kind of example would change with the size.
    grids:
      - {task: esci, paper_train_size: [5000, 10000, 50000]}
      - {task: queryner, paper_train_size: [1000, 5000, 7841]}
      - {task: [amasum, descriptions], paper_train_size: [1000, 5000, 10000, 25000]}

  merge-pairs:
    about: Each pair of specialists merged by the paper's mean, and scored on both tasks.
    group: all
    settings: &apart {keep_out: [esci, queryner, amasum, descriptions]}
    grids:
      - task: ["esci,queryner", "esci,amasum", "esci,descriptions",
               "queryner,amasum", "queryner,descriptions", "amasum,descriptions"]
        merge: mean

  merge-all:
    about: Four specialists against mixed training and each way of merging them.
    group: all
    settings: *apart
    grids:
      - {task: "esci,queryner,amasum,descriptions", merge: [mean, factor-mean, ties, dare, svd, tuned]}
      - {task: "esci,queryner,amasum,descriptions"}

  controls:
    about: Can your model learn from each mechanism at all? Each follows its ablation, on a set that only it can solve.
    settings: {validation_size: 0}
    grids:
      - &token-control
        task: token-control
        method: per-candidate
        label: text only
        stages: [[text]]
        train_size: 320
        limit: 100
        start_from: null
        fusion.affinity: false
      - &fused-control {<<: *token-control, label: media token, stages: [[text, fusion]], fusion.modalities: [[text, media]]}
      - {<<: *fused-control, label: ui token, fusion.modalities: [[text, ui]]}
      - {<<: *fused-control, label: bi token, fusion.modalities: [[text, bi]]}
      - &lettered-control {task: token-control, method: bundle-llm, label: text only, stages: [[text]], train_size: 800, limit: 100}
      - &fused-letters {<<: *lettered-control, label: media token, stages: [[text, fusion]], fusion.modalities: [[text, media]]}
      - {<<: *fused-letters, label: ui token, fusion.modalities: [[text, ui]]}
      - {<<: *fused-letters, label: bi token, fusion.modalities: [[text, bi]]}
      - &photo-control
        task: photo-control
        method: [title-only, vst]
        label: untuned
        limit: 60
        max_new_tokens: 32
        summaries.question: What colour is the product in this image?
      - &tuned-control {<<: *photo-control, method: lora, label: on titles, train_size: 160, epochs: 1}
      - {<<: *tuned-control, label: on titles and summaries, prompt.item: "({title}, {summary})"}

  # A cell that names no method runs the task's default: bundle-llm, or per-candidate in `quick`.
  bundle-main:
    about: Bundle-LLM's Table 2. The tuned model against conventional models and prompting.
    <<: &bundle-study {group: bundle-all, each_task: [bundles, pog, pog_dense, spotify, spotify_sparse]}
    grids:
      - {}
      - {method: [bundle-llm, multivae, bilstm, hypergraph, clhe, zero-shot, few-shot]}

  bundle-modalities:
    about: Table 3. Each modality alone, and beside the text.
    <<: *bundle-study
    settings: &model-alone {start_from: null} # Else the features of `boosted` would reach every variant.
    grids:
      - {label: Text, stages: [[text]]}
      - {label: Media, fusion.modalities: [[media]], stages: [[joint]]}
      - {label: UI, fusion.modalities: [[ui]], stages: [[joint]]}
      - {label: BI, fusion.modalities: [[bi]], stages: [[joint]]}
      - {label: Text+Media, fusion.modalities: [[text, media]]}
      - {label: Text+UI, fusion.modalities: [[text, ui]]}
      - {label: Text+BI, fusion.modalities: [[text, bi]]}
      - {label: All}

  bundle-tokens:
    about: Table 4. A token per modality against one fused token, and the three separators.
    <<: *bundle-study
    settings: *model-alone
    grids:
      - {label: Prompt, fusion.tokens: prompt}
      - {label: Fusion with a textual separator, fusion.separator: text}
      - {label: Fusion with no separator, fusion.separator: none}
      - {label: Fusion with a soft separator, fusion.separator: soft}

  bundle-stages:
    about: Figures 3 and 6. The stages apart, together and in turn, with their loss curves.
    <<: *bundle-study
    settings: *model-alone
    grids:
      - {label: S1, stages: [[text]]}
      - {label: S2, stages: [[fusion]]}
      - {label: S1+S2, stages: [[joint]]}
      - {label: S1→S2, stages: [[text, fusion]]}

  bundle-candidates:
    about: Figure 4. From 2 to 20 candidates, against CLHE.
    <<: *bundle-study
    grids: &by-candidates
      - {candidates: [2, 5, 10, 20]}
      - {candidates: [2, 5, 10, 20], method: clhe}

  bundle-cold:
    about: Table 5. The same, with no item shared between training and test.
    group: bundle-all
    each_task: [bundles, pog]
    settings: {split: cold}
    grids: *by-candidates

  bundle-cost:
    about: Figure 5. Tokens and time per question for text alone, a token per modality and one fused token.
    <<: *bundle-study
    settings: *model-alone
    grids:
      - {label: Text, stages: [[text]]}
      - {label: Prompt, fusion.tokens: prompt}
      - {label: Fusion}

  rerank-main:
    about: Rec-GPT4V's Table 1. Visual-Summary Thought against prompts with photos.
    <<: &rerank-study {group: rerank-all, each_task: [rerank, amazon_sports, amazon_clothing, amazon_beauty, amazon_toys]}
    grids:
      - {method: [mm, mm-icl, mm-cot, vst], paper_model: [llava-hf/llava-1.5-7b-hf, llava-hf/llava-1.5-13b-hf]}

  rerank-photos:
    about: Figure 1. Titles alone against titles with photos.
    <<: *rerank-study
    grids:
      - {method: [title-only, mm]}

  rerank-ablation:
    about: Figure 3. The kinds of summary, over three orders of the candidates.
    group: rerank-all
    each_task: [rerank, amazon_toys]
    seeds: 3
    grids:
      - method: [title-only, mm, summary-vst, vst, titlesum-vst, title-based-vst]
        paper_model: llava-hf/llava-1.5-13b-hf
