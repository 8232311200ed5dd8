// Decisions as a CSV table, in both directions.
const TABLE_VERDICTS = new Map([["accept", "accept"], ["accepted", "accept"], ["reject", "reject"], ["rejected", "reject"], ["fix", "fix"]]);
const maskId = (row) => `m${row.mask_hash}-${row.image_hash}`;

// A byte of a file's name that is not UTF-8 is written as in scores.csv.
const escapeBytes = (text) => text.replace(/\p{Surrogate}/gu, (byte) => `\\u${byte.charCodeAt(0).toString(16)}`);

function tableLine(row) {
  const { verdict, reviewer, time } = decisions.get(row.key);
  const isFormula = (text) => /^\s*[=+\-@]|^[\t\r]/.test(text);
  const cells = [
    verdict === "corrected" ? "fix" : verdict,
    escapeBytes(row.csv_path ?? (isFormula(row.path) ? `./${row.path}` : row.path)),
    row.frame,
    facts.csv_classes[facts.classes.indexOf(row.class_name)],
    row.status,
    maskId(row),
    isFormula(reviewer) ? `'${reviewer}` : reviewer,
    time,
  ];
  return cells.map((value) => `"${String(value ?? "").replaceAll('"', '""')}"`).join(",");
}

async function saveTable() {
  await store.sync().catch(() => {}); // Without the server, the table still has all that the page shows.
  const text = ["decision,path,frame,class,status,mask_id,reviewer,time", ...rows.filter(isDecided).map(tableLine), ""].join("\r\n");
  const mark = /^[\0-\x7f]*$/.test(text) ? "" : "\ufeff";
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([mark, text], { type: "text/csv" }));
  link.download = "decisions.csv";
  link.click();
  store.markSaved();
  showDecisions();
}

function splitCells(text, delimiter) {
  const cell = new RegExp(` *(?:"((?:[^"]|"")*)")?([^${delimiter}\\r\\n]*)([${delimiter}]|\\r\\n|\\r|\\n|$)`, "gy");
  const table = [[]];
  for (const [, quoted = "", plain, end] of text.matchAll(cell)) {
    table.at(-1).push((quoted.replaceAll('""', '"') + plain).normalize().trim().replace(/^'/, ""));
    if (end !== delimiter) table.push([]);
  }
  return table;
}

// Gives each line below the header as an object, with its number.
function parseTable(text) {
  for (const delimiter of ",;\t|") {
    const table = splitCells(text, delimiter);
    const header = table.findIndex((cells) => cells.length > 1 && cells.some((cell) => cell.toLowerCase() === "path"));
    if (header < 0) continue;
    const headings = table[header].map((heading) => heading.toLowerCase().replace(/[\s-]+/g, "_"));
    const named = (cells) => Object.fromEntries(headings.map((heading, column) => [heading, cells[column] ?? ""]));
    return table.map((cells, index) => ({ ...named(cells), number: index + 1 })).slice(header + 1).filter((line) => line.path);
  }
  throw new Error("the table has no header row with a `path` column.");
}

async function readTable(file) {
  let text;
  try {
    text = new TextDecoder("utf-8", { fatal: true }).decode(await file.arrayBuffer());
  } catch {
    throw new Error("the table is not UTF-8 text. Save it as 'CSV UTF-8'.");
  }
  const place = (path, frame, name) => JSON.stringify([path.normalize().trim().replace(/^\.\//, ""), frame, name.normalize().toLowerCase()]);
  const places = new Map(rows.filter((row) => row.hasMask).map((row) => [place(escapeBytes(row.path), row.frame, row.class_name), row]));
  const onlyClass = facts.classes.length === 1 ? facts.classes[0] : "";
  const lines = [];
  const leftOut = [];
  for (const line of parseTable(text)) {
    const frame = line.frame ? Number(line.frame.replace(",", ".")) : null;
    const row = Number.isNaN(frame) ? undefined : places.get(place(line.path, frame, line.class || onlyClass));
    const verdict = TABLE_VERDICTS.get(line.decision?.toLowerCase());
    const leaveOut = (why) => leftOut.push(`line ${line.number}, ${line.path}: ${why}`);
    if (!row) leaveOut("it has no mask among these results");
    else if (line.mask_id && line.mask_id.toLowerCase() !== maskId(row)) leaveOut("its mask or image has changed");
    else if (line.decision && !verdict) leaveOut(`"${line.decision}" is not accept, reject or fix`);
    else lines.push({ row, verdict, reviewer: line.reviewer, time: /^\d{4}-.*T/.test(line.time) ? line.time : undefined });
  }
  return { lines, leftOut };
}

async function loadTable(file) {
  const MOST_NAMED = 20;
  try {
    const { taken, left_out: leftOut, isQueue } = await store.loadTable(file);
    showDecisions();
    const report = isQueue ? [] : [`Loaded ${count(taken)} new decision(s).`];
    if (leftOut.length) report.push(`Left out ${count(leftOut.length)}:`, ...leftOut.slice(0, MOST_NAMED));
    tell(report.join("\n"), leftOut.length > 0);
  } catch (error) {
    tell(`Not loaded: ${error.message}`, true);
  }
}
