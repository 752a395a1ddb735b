const RATING_KEYS = { 1: "left", 2: "right", 0: "tie", ArrowLeft: "left", ArrowRight: "right", u: "undo", s: "save" };
const RATING_COLUMNS = ["task", "id", "left", "right", "winner", "left_text", "right_text"];

// A spreadsheet would run text that starts like a formula.
const csvCell = text => `"${(/^'*\s*[=+\-@]/.test(text) && !/^[+-]\d[\d.,]*$/.test(text) ? "'" + text : text).replaceAll('"', '""')}"`;

for (const element of document.querySelectorAll(".blind")) {
  const { task, systems, rows, key } = dataOf(element);
  const choices = [...element.querySelectorAll("select")];
  const dialog = element.querySelector("dialog");
  choices.forEach((choice, side) => {
    systems.forEach(name => choice.add(new Option(name)));
    choice.selectedIndex = side;
  });

  // Ratings outlast a reload where the browser lets a local file store anything.
  let ratings = [];
  try { ratings = JSON.parse(localStorage.getItem(key)) ?? []; } catch {}
  let shown = null;

  const ofThisPair = () => {
    const names = choices.map(choice => systems[choice.selectedIndex]);
    return ratings.filter(rating => names.includes(rating.left) && names.includes(rating.right));
  };

  const showNext = () => {
    try { localStorage.setItem(key, JSON.stringify(ratings)); } catch {}
    const done = new Set(ofThisPair().map(rating => rating.id));
    const row = rows.find(row => !done.has(row.id));
    const sides = choices.map(choice => choice.selectedIndex);
    if (Math.random() < 0.5) sides.reverse();
    shown = row && { row, sides };
    dialog.querySelector(".input").textContent = row ? row.input : "Every example is rated. Save the file.";
    dialog.querySelectorAll(".pair p").forEach((text, side) => {
      text.textContent = row ? row.outputs[sides[side]] || "(nothing)" : "";
    });
    dialog.querySelector("[role=status]").textContent = `${done.size} of ${rows.length} rated`;
  };

  const rate = winner => {
    if (!shown) return;
    const [left, right] = shown.sides;
    const { id, marks } = shown.row;
    ratings.push({
      task, id, winner, left: systems[left], right: systems[right], left_text: marks[left], right_text: marks[right],
    });
    showNext();
  };

  const actions = {
    start: () => {
      if (choices[0].selectedIndex === choices[1].selectedIndex) return;
      showNext();
      dialog.showModal();
    },
    left: () => rate("left"),
    right: () => rate("right"),
    tie: () => rate("tie"),
    undo: () => {
      const last = ofThisPair().at(-1);
      ratings = ratings.filter(rating => rating !== last);
      showNext();
    },
    save: () => {
      const lines = [RATING_COLUMNS, ...ratings.map(rating => RATING_COLUMNS.map(name => rating[name]))];
      const file = new Blob([lines.map(line => line.map(csvCell).join(",") + "\n").join("")], { type: "text/csv" });
      Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download: "ratings.csv" }).click();
    },
    close: () => dialog.close(),
  };
  element.addEventListener("click", event => actions[event.target.dataset.do]?.());
  dialog.addEventListener("keydown", event => {
    const name = RATING_KEYS[event.key] ?? RATING_KEYS[event.key.toLowerCase()];
    if (!(event.repeat || event.ctrlKey || event.metaKey || event.altKey)) actions[name]?.();
  });
}
