// Sortable tables, and the jobs of a sweep. Data reaches the page only as text nodes.
"use strict";

const VERDICTS = document.documentElement.dataset.verdicts.split(" "); // worst first
const ROWS_AT_A_TIME = 100;
const naturalOrder = new Intl.Collator("en", { numeric: true }).compare; // layer2 before layer10

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function asText(value) {
  if (value === null) return "";
  if (Array.isArray(value)) return `[${value.join(", ")}]`;
  return typeof value === "number" && !Number.isInteger(value) ? withExponent(value) : String(value);
}

const withExponent = (value) => value.toExponential(1).replace(/e(.)(\d)$/, (all, sign, digit) => `e${sign}0${digit}`); // as Python writes it

// All numbers of a column have one format.
function inColumn(kind, value) {
  if (typeof value !== "number") return asText(value);
  if (kind === "decimal") return value.toFixed(1);
  return kind === "number" && value ? withExponent(value) : String(value);
}

// A sentence of ours, with each name between backticks set as code.
function withCode(text) {
  return text.split(/(?<!`)`([^`\n]+)`(?!`)/).map((part, n) => (n % 2 ? element("code", {}, part) : part));
}

function compare(kind, a, b) {
  if (kind === "verdict") return VERDICTS.indexOf(b) - VERDICTS.indexOf(a);
  if (!["number", "decimal", "count", "job"].includes(kind)) return naturalOrder(asText(a), asText(b));
  const size = (value) => (typeof value === "string" ? Infinity : value); // "inf" or "nan"
  return size(a) === size(b) ? 0 : size(a) - size(b);
}

class Listing {
  constructor(container) {
    const data = JSON.parse(container.querySelector("script").textContent);
    const columns = Object.entries(data.columns).map(([heading, kind], index) => ({ heading, kind, index }));
    this.rows = data.rows;
    this.columns = columns.filter(({ kind }) => kind !== "more");
    this.extras = columns.filter(({ kind }) => kind === "more");
    this.search = element("input", { type: "search", placeholder: "Filter", ariaLabel: "Filter" });
    this.choices = this.columns
      .filter(({ kind }) => kind === "choice" || kind === "verdict")
      .map((column) => ({ index: column.index, select: this.chooser(column) }));
    this.count = element("span", { className: "matches", ariaLive: "polite" });
    this.head = element("tr", {}, ...this.columns.map((column) => this.heading(column)));
    this.body = element("tbody");
    this.more = element("button", { onclick: () => this.extend() }, "Show more");

    const controls = [this.search, ...this.choices.map(({ select }) => select), this.count];
    const table = element("table", {}, element("thead", {}, this.head), this.body);
    container.append(
      element("div", { className: "controls", oninput: () => this.refresh() }, ...controls),
      element("div", { className: "scroll" }, table),
      this.more,
    );
    this.refresh();
  }

  chooser({ heading, kind, index }) {
    const values = [...new Set(this.rows.map((row) => asText(row[index])))].filter(Boolean);
    const options = values.sort((a, b) => compare(kind, a, b)).map((value) => new Option(value, value));
    return element("select", { ariaLabel: heading }, new Option(`any ${heading}`, ""), ...options);
  }

  heading(column) {
    const cell = element("th", { className: column.kind }, element("button", {}, column.heading));
    cell.onclick = () => {
      const worstFirst = ["number", "decimal", "verdict"].includes(column.kind);
      const descending = cell.ariaSort ? cell.ariaSort === "ascending" : worstFirst;
      for (const other of this.head.children) other.ariaSort = null;
      cell.ariaSort = descending ? "descending" : "ascending";
      this.sort(column, descending ? -1 : 1);
    };
    return cell;
  }

  sort({ kind, index }, direction) {
    this.rows.sort(({ [index]: a }, { [index]: b }) => {
      if (a === null || b === null) return (a === null) - (b === null); // blanks go last either way
      return direction * compare(kind, a, b);
    });
    this.refresh();
  }

  refresh() {
    const words = this.search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const hasWord = (row, word) => row.some((cell) => typeof cell === "string" && cell.toLowerCase().includes(word));
    this.matches = this.rows.filter(
      (row) =>
        this.choices.every(({ index, select }) => !select.value || select.value === asText(row[index])) &&
        words.every((word) => hasWord(row, word)),
    );
    this.count.textContent = `${this.matches.length} of ${this.rows.length} rows`;
    this.shown = 0;
    this.body.replaceChildren();
    this.extend();
  }

  extend() {
    const rows = this.matches.slice(this.shown, this.shown + ROWS_AT_A_TIME);
    this.body.append(...rows.map((row) => this.line(row)));
    this.shown += rows.length;
    this.more.hidden = this.shown === this.matches.length;
  }

  line(row) {
    const line = element("tr");
    for (const { kind, index } of this.columns) {
      const text = inColumn(kind, row[index]);
      const content = kind === "job" ? element("a", { href: `#job-${text}` }, text) : text;
      line.append(element("td", { className: kind === "verdict" ? `verdict ${text}` : kind }, content));
    }
    if (this.extras.length) {
      Object.assign(line, { className: "opens", tabIndex: 0, onclick: () => this.toggle(line, row) });
      line.onkeydown = (event) => event.key === "Enter" && line.click();
    }
    return line;
  }

  toggle(line, row) {
    if (line.nextSibling?.className === "more") return line.nextSibling.remove();
    const list = element("dl");
    for (const { heading, index } of this.extras) {
      if (row[index] === null) continue;
      list.append(element("dt", {}, heading), element("dd", {}, ...withCode(asText(row[index]))));
    }
    line.after(element("tr", { className: "more" }, element("td", { colSpan: this.columns.length }, list)));
  }

  // Filter by the module of the tensor with this number, and open that tensor's row.
  reveal(number) {
    const row = this.rows.find(([position]) => position === number);
    if (!row) return;
    for (const { select } of this.choices) select.value = "";
    this.search.value = row[1];
    this.refresh();
    const at = this.matches.indexOf(row);
    while (this.shown <= at) this.extend();
    this.body.children[at].click();
    this.body.children[at].scrollIntoView({ block: "center" });
  }
}

function activate(section) {
  for (const container of section.querySelectorAll(".listing")) {
    const listing = new Listing(container);
    if (container.id !== "layers") continue;
    section.querySelector("#passes")?.addEventListener("click", (event) => {
      const mark = event.target.closest(".mark");
      if (!mark) return;
      event.preventDefault();
      listing.reveal(Number(mark.getAttribute("href").replace("#tensor-", "")));
    });
  }
}

function unpack(script) {
  const bytes = Uint8Array.from(atob(script.textContent), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

const overview = document.getElementById("overview");
const job = document.getElementById("job");
let overviewScroll = 0;

async function followAddress() {
  const address = location.hash;
  const packed = /^#job-\d+$/.test(address) && document.getElementById(address.replace("#job", "packed"));
  if (packed) {
    const html = await unpack(packed); // a run's section, escaped when the page was written
    if (location.hash !== address) return;
    if (!overview.hidden) overviewScroll = scrollY;
    job.querySelector("main").innerHTML = html;
    job.querySelector("#job-label").textContent = overview.querySelector(`#grid [href="${address}"]`).title;
    activate(job.querySelector("main"));
  }
  overview.hidden = Boolean(packed);
  job.hidden = !packed;
  scrollTo(0, packed ? 0 : overviewScroll);
}

activate(overview);
if (job) {
  addEventListener("hashchange", followAddress);
  if (location.hash) followAddress();
}
